"""A formula for the iris's class number, in centimetres."""

import numpy as np
import sympy
from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split

import kan_kernels as kk

x, y = load_iris(return_X_y=True)
x, x_test, y, y_test = train_test_split(x, y, test_size=0.2, random_state=0, stratify=y)

model = kk.KAN([4, 2, 1], seed=0).double()
model.fit(x, y, lamb=0.01)  # with one output, the labels are numbers to regress on
model = model.prune()
model.auto_symbolic(lib=["x", "x^2", "exp", "tanh"])
model.fit(x, y, steps=20)

names = ["sepal_length", "sepal_width", "petal_length", "petal_width"]
(formula,), variables = model.symbolic_formula(var=names)
print(formula)

classes = np.round(sympy.lambdify(variables, formula)(*x_test.T))
right = (classes == y_test).sum()
print(f"{right} of {len(y_test)} right")
assert right >= 28
