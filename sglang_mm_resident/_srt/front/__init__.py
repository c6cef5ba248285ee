"""What runs outside the schedulers: the launch, the HTTP app and the CPU platform."""
