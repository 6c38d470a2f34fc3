import torch

from promea.methods.comparison.common.pairing import pair_across_domains


def test_pairs_cross_domains_and_otherwise_keep_the_permutation():
    generator = torch.Generator().manual_seed(0)
    for count in range(1, 30):
        domains = torch.randint(3, (count,), generator=generator)
        permutation = torch.rand(3, count, generator=generator).argsort()
        pairs, is_crossing = pair_across_domains(permutation, domains), domains[permutation] != domains
        assert torch.equal(pairs[is_crossing], permutation[is_crossing])
        assert (domains[pairs] != domains).all() or len(domains.unique()) == 1
        assert torch.equal(pair_across_domains(permutation, torch.ones_like(domains)), permutation)
