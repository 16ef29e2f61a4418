import subprocess
import sys


def test_no_framework_is_imported_until_a_live_model_is_given():
    code = (
        "import sys, hesscli; hesscli.from_torch, hesscli.from_keras;"
        " sys.exit(bool({'torch', 'keras', 'tensorflow', 'jax'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
