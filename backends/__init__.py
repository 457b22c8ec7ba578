"""Everything behind the page and the command line. Nothing here imports gradio."""
