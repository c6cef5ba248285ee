"""The code that meets SGLang: one folder a feature, beside the modules that features share."""
