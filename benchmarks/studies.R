# studies.R REPLICATES: the study of examples/laplace_bias.yaml as a loop, with 1 node and with 25.
suppressMessages(library(lme4))
for (sd in c(0.5, 1, 2)) for (size in c(2, 5, 20)) for (n in c(50, 200)) {
  data <- data.frame(group = rep(1:n, each = size), x = rep(1:size, n) / size)
  for (replicate in seq_len(as.integer(commandArgs(TRUE)[1]))) {
    data$y <- rbinom(n * size, 1, plogis(-1 + data$x + rnorm(n, 0, sd)[data$group]))
    for (nodes in c(1, 25)) try(vcov(glmer(y ~ x + (1 | group), data, binomial, nAGQ = nodes)))
  }
}
