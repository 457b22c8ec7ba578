"""A tokenizer file of the real length, for tests and benchmarks."""

from backends.jobs.demo.parts import write_tiktoken as write_tokenizer

__all__ = ["write_tokenizer"]
