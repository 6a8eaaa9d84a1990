from model_executor.types.checkpoint_file import path_inside, read_json_object

__all__ = ["path_inside", "read_json_object"]
