"""Ships bench/ inside the package, so that an install adds no top-level `bench`.

The tools for contributors stay in the checkout.
"""

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

TOOLS = "sglang_mm_resident._bench"
FOR_CONTRIBUTORS = ("differences", "gpu_report", "soak")


class UserTools(build_py):
    def find_package_modules(self, package: str, folder: str) -> list[tuple[str, str, str]]:
        found = super().find_package_modules(package, folder)
        return [x for x in found if not (package.startswith(TOOLS) and x[1] in FOR_CONTRIBUTORS)]


setup(
    packages=[
        *find_packages(include=["sglang_mm_resident*"]),
        TOOLS,
        *(f"{TOOLS}.{name}" for name in find_packages("bench", exclude=["host_cost"])),
    ],
    cmdclass={"build_py": UserTools},
    package_dir={TOOLS: "bench"},
    package_data={"sglang_mm_resident": ["alerts.yml"]},
)
