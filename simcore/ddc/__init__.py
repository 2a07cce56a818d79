"""A disaggregated data center: pools of compute and memory on a packet network, and its simulator."""
