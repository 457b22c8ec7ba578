"""From a request to its result: checking, downloading, running, and the queue with its worker."""
