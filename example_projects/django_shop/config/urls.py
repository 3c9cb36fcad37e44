from django.contrib import admin
from django.contrib.auth.views import LoginView
from django.urls import include, path
from shop import views

catalog = [
    path("", views.home, name="home"),
    path("products/<int:pk>/", views.product, name="product"),
]
accounts = [
    path("login/", LoginView.as_view(), name="login"),
    path("logout/", views.log_out, name="logout"),
    path("admin/", admin.site.urls),
]
urlpatterns = [path("", include((catalog, "shop"))), *accounts]
