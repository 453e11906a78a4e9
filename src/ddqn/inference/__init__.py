"""Using a model: the policy, evaluation, the audit and export."""
