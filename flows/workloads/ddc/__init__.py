"""`[ddc]`: worker allocation in a disaggregated data center."""
