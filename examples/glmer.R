# Rscript glmer.R DATA.csv ESTIMATES.csv: lme4's Laplace fit of each data set.
suppressMessages(library(lme4))
files <- commandArgs(trailingOnly = TRUE)
data <- read.csv(files[1])

# With lme4's default of 1e-7, some fits stop early and have standard errors near 0.
control <- glmerControl(tolPwrss = 1e-11)

fit_replicate <- function(rows) {
  fit <- suppressMessages(glmer(y ~ x + (1 | group), rows, binomial, control))
  data.frame(
    replicate = rows$replicate[1],
    name = c("intercept", "x", "sd_group"),
    estimate = c(fixef(fit), sqrt(VarCorr(fit)$group[1])),
    se = c(sqrt(diag(as.matrix(vcov(fit)))), NA)
  )
}

# A replicate missing from the output is recorded as failed; the others are unaffected.
fits <- lapply(split(data, data$replicate), function(rows) tryCatch(fit_replicate(rows), error = function(e) NULL))
write.csv(do.call(rbind, fits), files[2], row.names = FALSE)
