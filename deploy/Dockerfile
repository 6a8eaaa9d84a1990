# From the repository's root:
#   docker build -f deploy/Dockerfile -t model-executor .
#   docker run --gpus all -p 8000:8000 --stop-timeout 40 -v model-executor:/home/app -e MODEL_EXECUTOR_API_KEY \
#       model-executor Qwen/Qwen3-8B
FROM python:3.12-slim

# Triton compiles its launchers with gcc. torch's wheels bring the CUDA libraries.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml LICENSE /source/
COPY model_executor /source/model_executor
RUN pip install --no-cache-dir "/source[video]" && useradd --create-home app

USER app
EXPOSE 8000
ENTRYPOINT ["model-executor", "serve", "--host", "0.0.0.0"]
