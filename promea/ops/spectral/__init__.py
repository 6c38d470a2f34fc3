"""`recombine`, `mix_recombine` and `align`. A call passes through operators, registration and a backend."""
