"""The engine that runs GGUF models on llama.cpp. Only `layouts.py` knows what is private to it."""

VERSION = "0.3.38"
"""The release of llama-cpp-python whose private layouts `layouts.py` describes."""
