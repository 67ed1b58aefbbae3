"""OpenAI's Responses API, as a translation from and to chat completions. Nothing is stored."""
