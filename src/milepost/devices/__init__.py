"""What a process needs in order to compute on a CPU, a GPU or an NPU."""
