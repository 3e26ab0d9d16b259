"""A throwaway, real control plane on loopback."""
