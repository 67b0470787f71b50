"""Derivatives of implicit functions, ODEs and integrals."""
