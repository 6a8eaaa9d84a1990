"""Every POST route, with the call that reads its body and writes its answer."""

from model_executor.server.anthropic import CountTokensCall, MessagesCall
from model_executor.server.calls import Call
from model_executor.server.chat import ChatCall
from model_executor.server.completions import CompletionCall
from model_executor.server.pooling import ClassifyCall, EmbeddingCall, PoolCall
from model_executor.server.responses import ResponsesCall
from model_executor.server.scoring import CohereRerankCall, RerankCall, ScoreCall
from model_executor.server.tokenizing import DetokenizeCall, TokenizeCall

POSTS: dict[str, type[Call]] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionCall,
    "/v1/responses": ResponsesCall,
    "/v1/messages": MessagesCall,
    "/v1/messages/count_tokens": CountTokensCall,
    "/v1/embeddings": EmbeddingCall,
    "/pooling": PoolCall,
    "/classify": ClassifyCall,
    "/score": ScoreCall,
    "/v1/score": ScoreCall,
    "/rerank": RerankCall,
    "/v1/rerank": RerankCall,
    "/v2/rerank": CohereRerankCall,
    "/tokenize": TokenizeCall,
    "/detokenize": DetokenizeCall,
}
