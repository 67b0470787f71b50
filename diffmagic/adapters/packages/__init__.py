"""The objects of followed packages, where they meet NumPy, SciPy or a tracer's operator."""

from diffmagic.adapters.packages import protocols, subclasses
from diffmagic.core.adoption import ADAPTERS, Adapter
from diffmagic.dispatch.registry import follows

follows("numpy.ma")
ADAPTERS.of_packages = Adapter(protocols.intercept, prepare=subclasses.prepare)
