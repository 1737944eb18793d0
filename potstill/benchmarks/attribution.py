"""Which layer each kernel belongs to, and which kernel does each node's arithmetic.

Runtimes fuse, rename and add kernels. A layer's share of the peak is right only if its arithmetic is counted where its
time is.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from potstill.benchmarks.flops import Node
from potstill.runtime.runner import Kernel
from potstill.spec import layer_of

FUSED_LAYER = "(fused products)"
"""Stands for the products that a runtime has fused under names which lead back to no single layer."""

PRODUCT = re.compile("Conv(?!ert)|MatMul|[Gg]emm|FullyConnected|myl_.*Fc")
"""Finds the kernels that do a convolution or matrix product, by their operator or name."""

_ATTENTION = re.compile("Attention|mha|Subgraph")
_LAYOUT = re.compile("Transpose|Reorder|Quantize")
_TORCH_MARK = "/aten::"


class Attribution:
    """The layers of one trace's kernels, and of a graph's nodes."""

    def __init__(self, kernels: Sequence[Kernel], nodes: Sequence[Node]) -> None:
        self.of_kernel: dict[str, str] = {}
        """By the kernel's name."""
        self.of_node = {node: node.layer for node in nodes}
        """A product that was fused with another layer's goes to that layer."""
        self._nodes = nodes
        self._operators = {kernel.name: kernel.operator for kernel in kernels}
        if any(_TORCH_MARK in name for name in self._operators):
            self._follow_modules()
            return
        self._held = _named_nodes(list(self._operators), nodes)
        self._claim_from_downstream()
        self._claim_in_order()
        for name, held in self._held.items():
            if held and name not in self.of_kernel:
                self.of_kernel[name] = max(held, key=lambda node: node.flops).layer
                self.of_node |= {node: self.of_kernel[name] for node in held if node.flops}
        self._place_the_nameless()

    def _follow_modules(self) -> None:
        """PyTorch names the module that ran each kernel. That may be a parent of the one that holds the weights."""
        self.of_kernel = {name: layer_of(name) for name in self._operators}
        timed = set(self.of_kernel.values())
        for node in self._nodes:
            layer = node.layer
            while node.flops and layer and layer not in timed:
                layer = layer.rpartition(".")[0]
            self.of_node[node] = layer or node.layer

    def _unclaimed(self) -> list[Node]:
        claimed = {node for held in self._held.values() for node in held}
        return [node for node in self._nodes if node.flops and node not in claimed]

    def _claim_from_downstream(self) -> None:
        """A product that has absorbed a sum, a scale or an activation is often named after the last of them."""
        readers = defaultdict(list)
        for node in self._nodes:
            for tensor in node.inputs:
                readers[tensor.name].append(node)
        named = {node for held in self._held.values() for node in held}
        absorbing = {
            node: name
            for name, held in self._held.items()
            if not any(node.flops for node in held) and self._is_arithmetic(self._operators[name])
            for node in held
        }
        for product in self._unclaimed():
            kind, reached = PRODUCT if product.has_weights else _ATTENTION, [product]
            for node in reached:
                if node in absorbing and kind.search(self._operators[absorbing[node]]):
                    self._held[absorbing[node]].append(product)
                    break
                # Attention's two products, which have no weights, may share a kernel. No others do.
                if node is product or (node not in named and not (node.flops and node.has_weights)):
                    following = (reader for tensor in node.outputs for reader in readers[tensor.name])
                    reached += [reader for reader in following if reader not in reached]

    def _claim_in_order(self) -> None:
        """Kernels such as TensorRT's `__myl_FcAdd` name no node, but come in the order of the graph."""
        products = self._unclaimed()
        nameless = [(name, f"{operator} {name}") for name, operator in self._operators.items() if not self._held[name]]
        attentions = [name for name, words in nameless if _ATTENTION.search(words)]
        others = [name for name, words in nameless if PRODUCT.search(words) and name not in attentions]
        weightless = [node for node in products if not node.has_weights]
        if weightless and len(weightless) == 2 * len(attentions):
            for at, name in enumerate(attentions):
                self._held[name] += weightless[2 * at : 2 * at + 2]
            products, attentions = [node for node in products if node.has_weights], []
        if len(products) == len(others):
            for name, node in zip(others, products, strict=True):
                self._held[name].append(node)
        elif products and (attentions or others):
            self.of_kernel |= dict.fromkeys(attentions + others, FUSED_LAYER)
            self.of_node |= dict.fromkeys(products, FUSED_LAYER)

    def _place_the_nameless(self) -> None:
        """Any other kernel prepares the next one's input.

        It goes to the layer that makes this input, if that has no kernel of its own, and else to the next one's layer.
        """
        makers = {tensor.name: node.layer for node in self._nodes for tensor in node.outputs}
        timed = set(self.of_kernel.values())
        names = list(self._operators)
        following = next((name for name in reversed(names) if name in self.of_kernel), None)
        for name in reversed(names):
            if name in self.of_kernel:
                following = name
            elif following is None:
                self.of_kernel[name] = name
            else:
                products = [node for node in self._held[following] if node.flops]
                maker = makers.get(products[0].inputs[0].name) if products else None
                operator = self._operators[name]
                if maker is None or maker in timed or _LAYOUT.search(operator) or self._is_arithmetic(operator):
                    maker = self.of_kernel[following]
                self.of_kernel[name] = maker

    @staticmethod
    def _is_arithmetic(operator: str) -> bool:
        return bool(PRODUCT.search(operator) or _ATTENTION.search(operator))


def _named_nodes(kernel_names: Sequence[str], nodes: Sequence[Node]) -> dict[str, list[Node]]:
    """The nodes whose names stand in each kernel's name, whatever a runtime has done to their punctuation."""
    # The name of an output, or of an unnamed node, can be a bare number, so it counts only at the start.
    by_name = {_words(node.name): node for node in nodes if not node.name.isdigit()}
    at_start = {_words(tensor.name): node for node in nodes for tensor in node.outputs} | by_name
    longest = max(map(len, at_start), default=0)
    named: dict[str, list[Node]] = {}
    for name in kernel_names:
        words, start, found = _words(name), 0, []
        while start < len(words):
            known = by_name if start else at_start
            lengths = range(min(longest, len(words) - start), 0, -1)
            length = next((n for n in lengths if words[start : start + n] in known), 0)
            if length:
                found.append(known[words[start : start + length]])
            start += length or 1
        # TensorRT writes a whole region as `{ForeignNode[first...last]}`.
        if "..." in name and len(found) == 2:
            found = list(nodes[nodes.index(found[0]) : nodes.index(found[1]) + 1])
        named[name] = found
    return named


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", name))
