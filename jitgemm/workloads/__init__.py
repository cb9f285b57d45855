"""Shapes, manifests, recordings and models as lists of requests, and warming their kernels."""
