"""This writes YAML that is small as text and huge once its aliases are expanded."""


def aliases(form, end):
    """A small file in which each line is nine times the one before."""
    lines = (f"a{n}: &a{n} {form.format(', '.join([f'*a{n - 1}'] * 9))}" for n in range(1, 11))
    return "\n".join(["a0: &a0 {x: y}", *lines, end])
