"""A rank's view with no sockets around it."""

from collections import Counter

from kvevents.router.fleet import Fleet
from kvevents.router.index.prompt import Prompt
from kvevents.router.index.tree import GPU, MAX_COPIES
from kvevents.router.pool import survey
from tests.stock import payload


class OneRank:
    def __init__(self, **fleet_options):
        self.fleet = Fleet(**fleet_options)
        self.rank = self.fleet.add_rank("a", 0)
        self.view, self.tree = self.rank.view, self.rank.view.tree

    @property
    def counters(self):
        return self.view.counters

    def apply(self, *events):
        assert self.view.ingest(payload(*events))

    def prompt(self, tokens, **identity):
        return Prompt(self.fleet.seed, tokens, **identity)

    def survey(self, token_ids, **identity):
        prompt, pool = self.prompt(token_ids, **identity), self.fleet.holders(None)
        survey(pool.address, pool.size, prompt.address)
        return self.rank.books

    def tiers(self, tokens, **identity):
        """The hits of these tokens with one more behind them."""
        books = self.survey([*tokens, 0], **identity)
        return books.confirmed_tokens, books.cpu_tokens, books.disk_tokens

    def hit(self, tokens, **identity):
        return self.tiers(tokens, **identity)[0]

    def settle(self):
        """Let time pass with no events."""
        self.view.tidy(0)
        self.view.tidy(10**9)

    def check_tree(self):
        """Work out again every count that the kernels keep up as they go."""
        self.settle()
        nodes = dict(enumerate(self.view.storage.nodes(), 1))
        live = {i: node for i, node in nodes.items() if node["copies"] or node["references"]}
        held = {i for i, node in live.items() if node["copies"] >> GPU & MAX_COPIES}
        children = Counter(node["parent"] for node in live.values())
        held_children = Counter(live[i]["parent"] for i in held)
        assert (self.tree.num_nodes, self.tree.num_gpu) == (len(live), len(held))
        assert all(node["references"] == children[i] for i, node in live.items())
        assert all(node["held_children"] == held_children[i] for i, node in live.items())
        assert self.tree.num_holes == sum(held_children[i] > 0 for i in live.keys() - held)
