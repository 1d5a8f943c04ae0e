"""The benchmark and the soak test. All of their traffic stays on loopback."""
