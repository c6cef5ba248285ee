"""The code that meets SGLang: subclasses, hooks and their start-up checks."""
