"""From a file to its embedding. Nothing here imports SGLang."""
