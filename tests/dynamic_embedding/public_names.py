"""Lists the public names of a `dynamic_embedding` package: TFRA's, or this one."""

import inspect

_MODULES = """data_flow keras keras.callbacks keras.layers keras.models math ragged_embedding_ops
    shadow_ops train""".split()


def examples(de):
    """An object of each class that gives its attributes only to objects."""
    policies = [de.FrequencyRestrictPolicy, de.TimestampRestrictPolicy]
    tables = [de.Variable(name=each.__name__, restrict_policy=each) for each in policies]
    return {
        "Variable": tables[0],
        "FrequencyRestrictPolicy": tables[0].restrict_policy,
        "TimestampRestrictPolicy": tables[1].restrict_policy,
        "shadow_ops.ShadowVariable": de.shadow_ops.ShadowVariable(tables[0]),
        "keras.layers.Embedding": de.keras.layers.Embedding(1, name="example"),
    }


def public_names(de):
    """Each class and function under all its paths, and each class's members under its first."""
    names, classes, objects = [], set(), examples(de)

    def is_own(value):
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
        return str(home).startswith(de.__name__)

    def visit(path, owner):
        members = {**vars(objects.get(path[:-1], owner)), **vars(owner)}
        for name, value in members.items():
            if name.startswith("_") or value is de:
                continue
            if inspect.isclass(owner):
                names.append(path + name)
            elif inspect.ismodule(value):
                if is_own(value) and path + name in _MODULES:
                    visit(f"{path}{name}.", value)
            elif is_own(value) and (
                hasattr(owner, "__path__") or value.__module__ == owner.__name__
            ):
                names.append(path + name)
                if inspect.isclass(value) and value not in classes:
                    classes.add(value)
                    visit(f"{path}{name}.", value)

    visit("", de)
    return names
