"""Teaching a pretrained decoder a task, and then which layers to skip."""
