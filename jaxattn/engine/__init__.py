"""The engine behind `jaxattn generate`: its scheduler, its runner, and the loop that joins them."""
