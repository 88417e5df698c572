"""Accelerated and quantized operators for x86 CPUs."""
