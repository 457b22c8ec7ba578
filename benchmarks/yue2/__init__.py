"""YuE2 at full size, beside its floors and transformers."""
