"""Unoptimized implementations of the published adapters, on autograd, torch.optim and scikit-learn.

They share no code with the plugin: every search is a loop, and every head has the full feature
dimension. Each `predict_*` function takes an episode and (N, D) queries, and returns (N, K)
probabilities. A model is a function from normalized features to logits.
"""

import copy
import math

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torch.nn.functional import cross_entropy, normalize, one_hot

LEARNING_RATE_GRID = (0.1, 0.01, 0.001)


def to_normalized_tensor(features):
    return normalize(torch.tensor(features, dtype=torch.float64), dim=1)


class TensorEpisode:
    """An episode and its queries as normalized float64 tensors."""

    def __init__(self, episode, queries):
        self.class_count = len(episode.classes)
        self.logit_scale = episode.scale
        self.features = to_normalized_tensor(episode.train.pooled)
        self.labels = torch.tensor(episode.train.labels)
        self.targets = one_hot(self.labels, self.class_count).double()
        self.class_features = [self.features[self.labels == k] for k in range(self.class_count)]
        self.sample_count, self.feature_dim = self.features.shape
        self.val_features = to_normalized_tensor(episode.val.pooled)
        self.val_labels = torch.tensor(episode.val.labels)
        self.has_validation = len(self.val_features) > 0
        self.queries = to_normalized_tensor(queries)
        self.prototypes = torch.zeros(self.class_count, self.feature_dim, dtype=torch.float64)
        for class_index, pool in enumerate(episode.prompts.features):
            self.prototypes[class_index] = to_normalized_tensor(pool).mean(0)
        self.unit_prototypes = normalize(self.prototypes, dim=1)

    def compute_class_means(self):
        return torch.stack([features.mean(0) for features in self.class_features])

    def compute_cosine_logits(self, features, weights):
        return self.logit_scale * features @ normalize(weights, dim=1).T

    def compute_train_loss(self, model):
        return cross_entropy(model(self.features), self.labels)

    def count_val_correct(self, model):
        return int((model(self.val_features).argmax(1) == self.val_labels).sum())

    def predict_with_best(self, models):
        """Return the probabilities of the first of `models` with the best validation accuracy."""
        best_model = max(models, key=self.count_val_correct)
        return best_model(self.queries).softmax(1).detach().numpy()


def minimize_loss(optimizer, compute_loss, epochs):
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
        scheduler.step()


def predict_ss_text_plus(episode, queries):
    tensors = TensorEpisode(episode, queries)
    prototypes = tensors.prototypes.clone()
    for class_index, features in enumerate(tensors.class_features):
        class_fraction = min(len(features), 1000) / tensors.sample_count
        prototypes[class_index] += tensors.logit_scale * class_fraction * features.sum(0)
    weights = prototypes - normalize(2 * prototypes - prototypes.mean(0), dim=1)
    return tensors.predict_with_best([lambda x: tensors.compute_cosine_logits(x, weights)])


def predict_clap(episode, queries, epochs=300, per_class_penalty=True):
    tensors = TensorEpisode(episode, queries)
    penalties = torch.stack(
        [
            tensors.compute_cosine_logits(features, tensors.prototypes).softmax(1)[:, k].mean()
            for k, features in enumerate(tensors.class_features)
        ]
    )
    penalties[penalties.isnan()] = penalties.nanmean()
    if not per_class_penalty:
        penalties[:] = penalties.mean()
    weights = nn.Parameter(tensors.prototypes.clone())

    def compute_logits(x):
        return tensors.compute_cosine_logits(x, weights)

    def compute_loss():
        squared_distances = (weights - tensors.prototypes).square().sum(1)
        return tensors.compute_train_loss(compute_logits) + (penalties * squared_distances).mean()

    minimize_loss(torch.optim.SGD([weights], 0.1, momentum=0.9), compute_loss, epochs)
    return tensors.predict_with_best([compute_logits])


def predict_taskres(episode, queries, epochs=300):
    tensors = TensorEpisode(episode, queries)

    def train_model(ratio, learning_rate):
        residual = nn.Parameter(torch.zeros_like(tensors.prototypes))

        def compute_logits(x):
            return tensors.compute_cosine_logits(x, tensors.prototypes + ratio * residual)

        optimizer = torch.optim.SGD([residual], learning_rate, momentum=0.9)
        minimize_loss(optimizer, lambda: tensors.compute_train_loss(compute_logits), epochs)
        return compute_logits

    if not tensors.has_validation:
        return tensors.predict_with_best([train_model(0.5, 0.1)])
    return tensors.predict_with_best(
        train_model(ratio, learning_rate)
        for ratio in (0.2, 0.4, 0.6, 0.8, 1.0)
        for learning_rate in LEARNING_RATE_GRID
    )


def predict_clip_adapter(episode, queries, epochs=300):
    tensors = TensorEpisode(episode, queries)
    hidden_dim = tensors.feature_dim // 4

    def train_model(ratio, learning_rate):
        down_projection = nn.Linear(tensors.feature_dim, hidden_dim, bias=False)
        up_projection = nn.Linear(hidden_dim, tensors.feature_dim, bias=False)
        rng = episode.rng("clip-adapter")
        for layer in (down_projection, up_projection):
            bound = 1 / math.sqrt(layer.in_features)
            layer.weight.data = torch.tensor(rng.uniform(-bound, bound, layer.weight.T.shape).T)
        network = nn.Sequential(down_projection, nn.ReLU(), up_projection, nn.ReLU())

        def compute_logits(x):
            adapted_features = normalize(ratio * network(x) + (1 - ratio) * x, dim=1)
            return tensors.compute_cosine_logits(adapted_features, tensors.prototypes)

        optimizer = torch.optim.SGD(network.parameters(), learning_rate, momentum=0.9)
        minimize_loss(optimizer, lambda: tensors.compute_train_loss(compute_logits), epochs)
        return compute_logits

    if not tensors.has_validation:
        return tensors.predict_with_best([train_model(0.2, 0.1)])
    return tensors.predict_with_best(
        train_model(ratio, learning_rate)
        for ratio in (0.2, 0.4, 0.6, 0.8)
        for learning_rate in LEARNING_RATE_GRID
    )


def predict_wise_ft(episode, queries, epochs=300):
    tensors = TensorEpisode(episode, queries)
    weights = nn.Parameter(tensors.unit_prototypes.clone())

    def compute_loss():
        return cross_entropy(tensors.logit_scale * tensors.features @ weights.T, tensors.labels)

    minimize_loss(torch.optim.AdamW([weights], 1e-3), compute_loss, epochs)
    averaged_weights = 0.5 * weights + 0.5 * tensors.unit_prototypes
    return tensors.predict_with_best([lambda x: tensors.logit_scale * x @ averaged_weights.T])


def predict_lp_plus_plus(episode, queries, epochs=300):
    tensors = TensorEpisode(episode, queries)
    class_count = tensors.class_count
    cosines = tensors.features @ tensors.unit_prototypes.T
    cosine_sum = sum(cosines[tensors.labels == k, k].mean() for k in tensors.labels.unique())
    initial_alpha = 250 * float(cosine_sum) / class_count
    alphas = torch.full((class_count,), initial_alpha, dtype=torch.float64, requires_grad=True)
    head = nn.Linear(tensors.feature_dim, class_count)
    head.weight.data = torch.stack([features.sum(0) for features in tensors.class_features])
    initial_bias = episode.rng("lp++").uniform(-1, 1, class_count) / math.sqrt(tensors.feature_dim)
    head.bias.data = torch.tensor(initial_bias)
    learning_rate = 4 * tensors.sample_count / float(torch.linalg.svdvals(tensors.features)[0] ** 2)
    optimizer = torch.optim.SGD(head.parameters(), learning_rate, momentum=0.9)

    def build_model(head, alphas):
        return lambda x: head(x) + alphas * (x @ tensors.unit_prototypes.T)

    checkpoints = []
    for epoch in range(epochs):
        optimizer.zero_grad()
        tensors.compute_train_loss(build_model(head, alphas)).backward()
        optimizer.step()
        if epoch % 10 == 9 and episode.has_text:
            alphas.data -= tensors.sample_count / (4 * cosines.square().sum(0).max()) * alphas.grad
        checkpoints.append(build_model(copy.deepcopy(head), alphas.detach().clone()))
    return tensors.predict_with_best(reversed(checkpoints or [build_model(head, alphas)]))


def build_tip_model(tensors, keys, alpha=1.0, beta=1.0):
    def compute_logits(x):
        kernel = torch.exp(-beta * (1 - x @ keys.T))
        return 100 * x @ tensors.unit_prototypes.T + alpha * kernel @ tensors.targets

    return compute_logits


def predict_with_tip_search(tensors, keys, steps):
    grid = [0.1 + i * (50 - 0.1) / steps for i in range(steps)] if tensors.has_validation else [1.0]
    return tensors.predict_with_best(
        build_tip_model(tensors, keys, alpha, beta) for beta in grid for alpha in grid
    )


def predict_tip_adapter(episode, queries, steps=200):
    tensors = TensorEpisode(episode, queries)
    return predict_with_tip_search(tensors, tensors.features, steps)


def predict_tip_adapter_f(episode, queries, steps=200):
    tensors = TensorEpisode(episode, queries)
    keys = nn.Parameter(tensors.features.clone())
    model = build_tip_model(tensors, keys)
    optimizer = torch.optim.AdamW([keys], 1e-3, eps=1e-4)
    step_count = 20 * math.ceil(tensors.sample_count / 256)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    rng = episode.rng("tip-adapter-f")
    checkpoints = []
    for _ in range(20):
        for indices in torch.tensor(rng.permutation(tensors.sample_count)).split(256):
            optimizer.zero_grad()
            cross_entropy(model(tensors.features[indices]), tensors.labels[indices]).backward()
            optimizer.step()
            scheduler.step()
        checkpoints.append(keys.detach().clone())
    best_keys = checkpoints[-1]
    if tensors.has_validation:
        best_keys = max(
            checkpoints,
            key=lambda checkpoint: tensors.count_val_correct(build_tip_model(tensors, checkpoint)),
        )
    return predict_with_tip_search(tensors, best_keys, steps)


def predict_gda(episode, queries):
    tensors = TensorEpisode(episode, queries)
    class_means = tensors.compute_class_means()
    covariance = torch.cov((tensors.features - class_means[tensors.labels]).T)
    shrinkage = covariance.trace() * torch.eye(tensors.feature_dim).double()
    if not covariance.any():
        total_variance = tensors.features.var(dim=0, correction=0).sum()
        shrinkage = total_variance * torch.eye(tensors.feature_dim).double()
    scatter = (tensors.sample_count - 1) * covariance
    precision = tensors.feature_dim * torch.linalg.pinv(scatter + shrinkage)
    log_prior = math.log(1 / tensors.class_count)
    bias = log_prior - 0.5 * torch.diag(class_means @ precision @ class_means.T)

    def compute_discriminant(x):
        logits = x @ precision @ class_means.T + bias
        return torch.where(logits.isnan(), logits.nanmean(1, keepdim=True), logits)

    def build_model(alpha):
        return lambda x: 100 * x @ tensors.unit_prototypes.T + alpha * compute_discriminant(x)

    exponents = range(-4, 3) if tensors.has_validation else [0]
    return tensors.predict_with_best(build_model(10.0**exponent) for exponent in exponents)


def predict_proker(episode, queries):
    tensors = TensorEpisode(episode, queries)
    residuals = tensors.targets - tensors.features @ tensors.unit_prototypes.T

    def build_model(beta, ridge):
        def compute_kernel(x):
            return torch.exp(-beta / 2 * torch.cdist(x, tensors.features) ** 2)

        system = torch.eye(tensors.sample_count) + compute_kernel(tensors.features) / ridge
        coefficients = torch.inverse(system) @ residuals
        return lambda x: x @ tensors.unit_prototypes.T + compute_kernel(x) @ coefficients

    defaults = {1: (3.0, 0.05), 2: (2.6, 0.05), 4: (1.5, 0.05), 8: (1.66, 0.07), 16: (1.7, 0.1)}
    grid = [defaults[min(tensors.sample_count // tensors.class_count, 16)]]
    if tensors.has_validation:
        grid += [(beta, ridge) for beta in (1, 2, 5, 10, 20) for ridge in (0.01, 0.03, 0.1, 0.3, 1)]
    return tensors.predict_with_best(build_model(beta, ridge) for beta, ridge in grid)


def predict_prototype(episode, queries):
    tensors = TensorEpisode(episode, queries)
    class_means = tensors.compute_class_means()

    def compute_logits(x):
        squared_distances = (x[:, None] - class_means).square().sum(2)
        return (-tensors.logit_scale / 2 * squared_distances).nan_to_num(-math.inf)

    return tensors.predict_with_best([compute_logits])


def predict_logistic_regression(episode, queries):
    tensors = TensorEpisode(episode, queries)

    def train_model(inverse_penalty):
        classifier = LogisticRegression(alpha=1 / inverse_penalty, solver="newton-cg", tol=1e-9)
        classifier.fit(tensors.features.numpy(), tensors.labels.numpy())

        def compute_logits(x):
            logits = np.full((len(x), tensors.class_count), -np.inf)
            if len(x):
                logits[:, classifier.classes_] = classifier.predict_log_proba(x.numpy())
            return torch.tensor(logits)

        return compute_logits

    exponents = range(-1, 5) if tensors.has_validation else [0]
    return tensors.predict_with_best(train_model(10.0**exponent) for exponent in exponents)


def standardize_features(episode, queries):
    """Return the standardized training features and queries. Variances shrink to their median."""
    features = to_normalized_tensor(episode.train.pooled).numpy()
    variances = features.var(axis=0)
    variances = (len(features) * variances + 10 * np.median(variances)) / (len(features) + 10)
    return [
        (vectors - features.mean(axis=0)) / np.sqrt(variances)
        for vectors in (features, to_normalized_tensor(queries).numpy())
    ]


def predict_knn(episode, queries):
    features, queries = standardize_features(episode, queries)
    if not episode.multilabel:
        labels = episode.train.labels
        center = np.mean([features[labels == k].mean(axis=0) for k in set(labels)], axis=0)
        features, queries = features - center, queries - center
    search = NearestNeighbors(n_neighbors=min(50, len(features)), metric="cosine").fit(features)
    distances, indices = search.kneighbors(queries)
    labels = episode.train.labels
    weights = np.exp(-distances / 0.15) / np.bincount(labels)[labels[indices]]
    votes = np.einsum("qn,qnk->qk", weights, episode.train.targets[indices])
    return votes / votes.sum(axis=1, keepdims=True)


REFERENCE_IMPLEMENTATIONS = {
    "clap": predict_clap,
    "clip-adapter": predict_clip_adapter,
    "gda": predict_gda,
    "knn": predict_knn,
    "logistic-regression": predict_logistic_regression,
    "lp-plus-plus": predict_lp_plus_plus,
    "proker": predict_proker,
    "prototype": predict_prototype,
    "ss-text-plus": predict_ss_text_plus,
    "taskres": predict_taskres,
    "tip-adapter": predict_tip_adapter,
    "tip-adapter-f": predict_tip_adapter_f,
    "wise-ft": predict_wise_ft,
}
