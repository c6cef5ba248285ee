"""Multimodal rotary embedding, with the q/k norm and the KV write fused in."""
