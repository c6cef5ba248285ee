"""Ships bench/ inside the package, so that an install adds no top-level `bench`."""

from setuptools import find_packages, setup

TOOLS = "sglang_mm_resident._bench"

setup(
    packages=[
        *find_packages(include=["sglang_mm_resident*"]),
        TOOLS,
        *(f"{TOOLS}.{name}" for name in find_packages("bench")),
    ],
    package_dir={TOOLS: "bench"},
    package_data={"sglang_mm_resident": ["alerts.yml"]},
)
