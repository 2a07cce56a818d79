"""Hardware, topology, workload and queueing models, and the compiled simulators."""
