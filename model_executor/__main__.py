from model_executor.cli import main

raise SystemExit(main())
