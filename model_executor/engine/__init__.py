"""From what a user asks for to steps of the scheduler and the model runner, and back."""
