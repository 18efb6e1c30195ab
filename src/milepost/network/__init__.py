"""How our own processes reach each other: addresses, ports, stores and collectives."""
