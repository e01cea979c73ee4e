"""`jaxattn tune`: check the GPU backends on this machine's GPU, and find its best tiles."""
