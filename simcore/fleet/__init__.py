"""The simulator of a pool of servers that obeys scaling commands."""
