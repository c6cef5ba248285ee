"""Ships bench/ inside the package, so that an install adds no top-level `bench`.

The GPU report runs the tests, so it stays in the checkout.
"""

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

TOOLS = "sglang_mm_resident._bench"


class UserTools(build_py):
    def find_package_modules(self, package: str, folder: str) -> list[tuple[str, str, str]]:
        found = super().find_package_modules(package, folder)
        return [x for x in found if x[:2] != (TOOLS, "gpu_report")]


setup(
    packages=[
        *find_packages(include=["sglang_mm_resident*"]),
        TOOLS,
        *(f"{TOOLS}.{name}" for name in find_packages("bench")),
    ],
    cmdclass={"build_py": UserTools},
    package_dir={TOOLS: "bench"},
    package_data={"sglang_mm_resident": ["alerts.yml"]},
)
