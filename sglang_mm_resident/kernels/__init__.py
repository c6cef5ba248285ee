"""Each op runs Triton where the device has it or TRITON_INTERPRET=1, else its torch twin."""
