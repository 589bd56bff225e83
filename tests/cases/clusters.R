# Writes clusters.json: CR2 and its tests by clubSandwich. Run `Rscript clusters.R` in this folder.
#
# A GLM is given to clubSandwich as its working regression, the least squares on whitened rows.
library(clubSandwich)
set.seed(1)
group <- rep(0:8, c(3, 4, 5, 6, 6, 8, 9, 12, 19))
n <- length(group)
X <- round(cbind(1, rnorm(n), group %% 3 == 0, rnorm(9)[group + 1] + rnorm(n, sd = 0.3)), 3)
mu <- exp(drop(X %*% c(1.5, 0.3, 0.2, -0.2)) + rnorm(9, sd = 0.3)[group + 1])
L <- rbind(c(0, 1, -1, 0), c(0, 0, 1, 2))

answers <- function(y, family) {
  fit <- glm(y ~ 0 + X, family = family, control = list(epsilon = 1e-15, maxit = 200))
  fit <- update(fit, start = coef(fit))
  root <- sqrt(weights(fit, "working"))
  Z <- X * root
  working <- lm(I((fit$linear.predictors + residuals(fit, "working")) * root) ~ 0 + Z)
  V <- vcovCR(working, group, "CR2")
  each <- coef_test(working, V)
  wald <- function(rows) {
    test <- Wald_test(working, rows, V, test = "HTZ")
    c(test$Fstat, test$df_denom, test$p_val)
  }
  list(y = y, cov = matrix(V, 4), df = each$df_Satt, p = each$p_Satt, joint = wald(L),
       contrast = wald(L[1, , drop = FALSE]), CR0 = matrix(vcovCR(working, group, "CR0"), 4))
}

cases <- list(X = X, group = group, L = L,
              normal = answers(round(rnorm(n, mu), 3), gaussian()),
              poisson = answers(rpois(n, mu), poisson()),
              gamma = answers(round(rgamma(n, 5, 5 / mu), 3), Gamma("log")))
writeLines(jsonlite::toJSON(cases, digits = NA), "clusters.json")
