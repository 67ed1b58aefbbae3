"""Jobs over files of prompts. Nothing here is public; the command and the Ray stage use it."""
