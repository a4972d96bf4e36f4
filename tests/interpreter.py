"""Makes Triton's interpreter several times faster, so that CI can afford it."""

from triton.runtime import interpreter


def patch_once_a_launch():
    """It patches the whole language anew for each call that one kernel function makes to another."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(*args, **options):
        patched.clear()
        return launch(*args, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
