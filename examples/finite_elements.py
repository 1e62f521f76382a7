"""The stiffness matrices of many linear triangles, by one einsum."""

import numpy as np

import matmill

count = 200_000
corners = np.array([[0, 0], [1, 0], [0, 1]]) + np.random.default_rng(0).random((count, 3, 2)) / 4
shape_slopes = np.array([[-1.0, -1], [1, 0], [0, 1]])  # On the reference triangle.

jacobians = matmill.einsum("enx,nr->exr", corners, shape_slopes)
areas = np.linalg.det(jacobians) / 2
gradients = matmill.einsum("nr,erx->enx", shape_slopes, np.linalg.inv(jacobians))
stiffness = matmill.einsum("eix,ejx,e->eij", gradients, gradients, areas)

# The field u = x has a slope of 1, so its energy in each triangle is that triangle's area.
u = corners[..., 0]
energies = matmill.einsum("ei,eij,ej->e", u, stiffness, u)
print(f"{np.isclose(energies, areas).sum():,} of {count:,} elements hold the exact energy")
