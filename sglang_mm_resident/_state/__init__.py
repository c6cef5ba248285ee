"""What stays on the device between steps. Nothing here imports SGLang."""
