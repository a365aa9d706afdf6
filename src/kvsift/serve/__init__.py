"""The server, which speaks the APIs of OpenAI and Anthropic."""
