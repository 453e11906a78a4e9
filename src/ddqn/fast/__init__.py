"""The same maths as `ddqn.agent`, sooner: compiled CPU kernels and CUDA graphs."""
