"""The requests that clients send, in each API, and their translation to a chat request."""
