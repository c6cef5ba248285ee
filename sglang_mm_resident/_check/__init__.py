"""`sglang-mm-resident check`. It needs no extra, and for a running server no SGLang."""
