"""The accounts of cloud providers, whose credentials only the CLI that is billed to one receives."""

from pathlib import Path

from crucible.backends.base import BillingAccount, EnvironmentVariables
from crucible.backends.sandbox.toolchain_paths import find_absolute_paths
from crucible.utils.credentials import is_credential_variable

# Each value is the prefixes of the provider's variables, and its directory under HOME.
_CREDENTIAL_SOURCES = {
    "Amazon Bedrock": (("AWS_",), ".aws"),
    "Vertex AI": (("GOOGLE_APPLICATION_", "CLOUDSDK_"), ".config/gcloud"),
    "Microsoft Foundry": (("AZURE_", "ANTHROPIC_FOUNDRY_"), ".azure"),
}


def build_cloud_account(provider_name: str, env: EnvironmentVariables) -> BillingAccount:
    prefixes, directory = _CREDENTIAL_SOURCES[provider_name]
    variables = {name: value for name, value in env.items() if name.startswith(prefixes)}
    return BillingAccount(
        provider_name,
        tuple(name for name, value in variables.items() if is_credential_variable(name, value)),
        (Path.home() / directory, *find_absolute_paths(variables.values())),
    )
